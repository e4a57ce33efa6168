<annotation>
<filename>3.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>blue</name>
<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>14</xmax><ymax>12</ymax></bndbox></object>
<object><name>red</name>
<bndbox><xmin>19</xmin><ymin>4</ymin><xmax>28</xmax><ymax>14</ymax></bndbox></object>
</annotation>
