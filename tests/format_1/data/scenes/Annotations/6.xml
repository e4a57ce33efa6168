<annotation>
<filename>6.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>red</name>
<bndbox><xmin>2</xmin><ymin>4</ymin><xmax>13</xmax><ymax>13</ymax></bndbox></object>
<object><name>blue</name>
<bndbox><xmin>17</xmin><ymin>1</ymin><xmax>28</xmax><ymax>14</ymax></bndbox></object>
</annotation>
