<annotation>
<filename>0.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>red</name>
<bndbox><xmin>2</xmin><ymin>3</ymin><xmax>14</xmax><ymax>16</ymax></bndbox></object>
<object><name>blue</name>
<bndbox><xmin>18</xmin><ymin>1</ymin><xmax>27</xmax><ymax>11</ymax></bndbox></object>
</annotation>
