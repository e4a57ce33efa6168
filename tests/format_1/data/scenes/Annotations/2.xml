<annotation>
<filename>2.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>red</name>
<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>11</xmax><ymax>13</ymax></bndbox></object>
<object><name>blue</name>
<bndbox><xmin>19</xmin><ymin>2</ymin><xmax>28</xmax><ymax>11</ymax></bndbox></object>
</annotation>
